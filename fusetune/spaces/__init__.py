"""Search spaces, and the kernel families that turn a config into IR.

Only a family's `lower` may import TVM: the process that holds the search never loads it.
"""

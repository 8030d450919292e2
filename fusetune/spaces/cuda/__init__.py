"""The generation of CUDA C++ that kernel families share. It needs no TVM."""

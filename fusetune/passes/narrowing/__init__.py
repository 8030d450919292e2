"""Rewrite a plain graph to compute in narrow types. Nothing here loads TVM.

A narrowed graph has these nodes beyond a float32 one's:

    saturate        Rounds to int8 or uint8. Its numbers are that type's least and most.
    round_even      Rounds to a whole number, and stays float32.
    reread          Widens an 8-bit value that another kernel must have stored. It keeps a rounding
                    out of a kernel whose bounds it would break.
    matmul          Of an 8-bit a and an int8 b. It gives its int32 sums as float32.
    matmul          With `compute` bfloat16, it rounds both of its float32 operands.
    matmul          With `compute` int8, a float32 a and a constant int8 b, it quantises each row of
                    a. A third input is a vector that first multiplies the row.
    matmul          With the numbers (bits, group size), its inputs are a float32 a, a constant int8
                    b, b's scales and perhaps its zero points. `compute` may be int8.
    conv1d to 3d    Of an 8-bit x and int8 weights, or of two 16-bit floats, and giving float32. It
                    subtracts its `zero_point` from x, so that the padding adds nothing.

`gemm/quantising.py` has the exact arithmetic of each matmul. The two of an attention cluster have
one `compute`, and `attention/quantising.py` has theirs. Scales are ordinary multiplications, so
fusion moves them into the kernels around them.
"""

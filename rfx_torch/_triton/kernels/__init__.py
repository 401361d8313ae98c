"""What runs on the device. ``places`` explains the parameters that the kernels share.

Triton reads annotations as part of a signature, so arrays and the helpers' parameters have none.
"""

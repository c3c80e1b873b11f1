"""The parts that guidekit's networks are built of, and faster kernels for them."""

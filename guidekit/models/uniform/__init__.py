"""Pretrained networks of the uniform process, which denoise a canvas after an encoded prefix."""

"""Tokens that are replaced by random ones, and denoised one canvas at a time."""

"""Conversion of the declared colour encoding of an image or video to sRGB."""

"""Byte and pixel access: local and remote files, archives, decompression, TIFF strips and GDAL."""

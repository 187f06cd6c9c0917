"""Interpretation of pixel values: scale inference, stretched dB and border noise."""

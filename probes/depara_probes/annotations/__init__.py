"""Readers for segmentation masks and detection boxes."""

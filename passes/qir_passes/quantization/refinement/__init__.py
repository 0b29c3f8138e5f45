"""Passes that win back accuracy between `calibrate` and `lower`."""

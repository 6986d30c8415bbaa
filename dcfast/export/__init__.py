"""Encoders and classifiers as files to deploy, with dcfast or with another library."""

"""Measurements on plain tensors: probes that look for the domain, and retrieval quality."""

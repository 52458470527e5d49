"""Recommending for a history: the blend of popularity and taste, and fitting it to travellers' visits."""

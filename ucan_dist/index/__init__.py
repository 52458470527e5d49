"""FAISS shards: building them to a recall target, and searching them."""

"""Jobs beside the pipeline: embed, measure and audit. None of them needs Ray."""

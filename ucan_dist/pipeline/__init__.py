"""The run on Ray: placement, retries and data movement. The formulas live below."""

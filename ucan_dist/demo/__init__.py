"""Generates made-up data for `ucan demo`, the tutorial and the tests."""

from ucan_dist.demo.cities import demo_settings, made_up_cities, show_search, write_cities
from ucan_dist.demo.events import made_up_events, write_events

__all__ = ["demo_settings", "made_up_cities", "made_up_events", "show_search", "write_cities", "write_events"]

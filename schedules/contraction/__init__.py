"""Contractions on a CPU: the schedule, the plan that follows from it, and the menu for the search."""

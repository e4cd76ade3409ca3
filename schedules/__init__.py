"""How a workload is computed: schedules, their spaces, and the plans derived from them."""

"""From a workload and a tuning database to a callable or an object file."""

"""Products whose constant weights stay narrow in memory: halves under f32, or codes by group."""

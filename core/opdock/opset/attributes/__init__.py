"""Check and decode the attributes of nodes, for the lowering rules and the fallbacks alike."""

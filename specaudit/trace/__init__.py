"""`specaudit trace`: the story of one line, key, resource, branch or effect."""

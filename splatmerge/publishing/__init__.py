"""Where a shipped model goes: a file, levels that stream, a page, or the globe."""

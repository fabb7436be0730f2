"""The built-in tasks. They reach `zoo` through entry points, as any plugin's do."""

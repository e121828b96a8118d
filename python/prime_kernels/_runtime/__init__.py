"""What every layer stands on: op registration, the registry, argument checks and torch's private names."""

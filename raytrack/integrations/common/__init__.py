"""What the integrations of all trainers share."""

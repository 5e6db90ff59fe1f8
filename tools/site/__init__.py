"""`blockhfl run`: a whole site in one process, built from the fleet's sensor, agent and gateway."""

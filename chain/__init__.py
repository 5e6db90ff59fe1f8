"""Trust: keys, rosters, manifests, certificates, the registry client, CIDs and content stores."""

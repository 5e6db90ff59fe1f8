"""Fleet membership: the member directory, certificate issuance and the site broker's access control."""

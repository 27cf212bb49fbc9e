"""The gateway through which tasks reach the physical devices of a site (one installation), within the site's limits."""

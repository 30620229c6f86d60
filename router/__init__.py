"""The router: the HTTP API, and the coordinator that places requests on workers and recovers them."""

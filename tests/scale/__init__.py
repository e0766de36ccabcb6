"""`make scale`: the controller against a real Kubernetes API, simulated nodes and a stand-in Neutron."""

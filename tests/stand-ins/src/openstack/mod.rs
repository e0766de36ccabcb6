//! Keystone, Neutron, Octavia and Barbican.

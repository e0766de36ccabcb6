mod warm_ports;

mod stuck;

mod lifecycle;
mod metadata_port;
mod nested;

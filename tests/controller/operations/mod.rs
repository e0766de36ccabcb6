mod at_rest;
mod settings;

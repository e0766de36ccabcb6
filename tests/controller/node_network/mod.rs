mod lifecycle;
mod nested;

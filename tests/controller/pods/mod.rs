mod nested;
mod without_pools;

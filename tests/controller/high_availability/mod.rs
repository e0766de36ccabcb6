mod lease;
mod restart;

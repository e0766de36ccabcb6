mod failed_lists;
mod orphans;
mod while_stopped;

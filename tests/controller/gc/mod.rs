mod failed_lists;
mod orphans;
mod other_projects;
mod while_stopped;

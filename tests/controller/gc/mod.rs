mod failed_lists;

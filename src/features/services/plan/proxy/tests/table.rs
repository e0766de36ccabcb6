//! The node's Service table, and its limit.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;

use proptest::prelude::*;

use super::super::table::{Owner, ServiceTable, Update};
use crate::api::ObjectKey;
use crate::api::frontend::{Frontend, FrontendKey, Scope};
use crate::api::service::Protocol;
use crate::testing;

fn owner(name: u8) -> Owner {
    Owner::Service(ObjectKey::cluster_wide(&name.to_string()))
}

fn entry(address: u8, backends: impl IntoIterator<Item = u8>) -> Vec<(FrontendKey, Frontend)> {
    let key = FrontendKey { address: ([10, 96, 0, address], 80).into(), protocol: Protocol::Tcp, scope: Scope::All };
    let backends = backends.into_iter().map(|it| SocketAddr::from(([10, 244, 0, it], 80))).collect();
    vec![(key, Frontend { backends, ..Frontend::default() })]
}

fn set(table: &mut ServiceTable, name: u8, wanted: Vec<(FrontendKey, Frontend)>) -> Update {
    let mut update = Update::default();
    table.set(&owner(name), wanted, &mut update);
    update
}

#[test]
fn removing_one_backend_moves_at_most_one_other() {
    let mut table = ServiceTable::new(100);
    set(&mut table, 1, entry(1, 0..50));
    let change = set(&mut table, 1, entry(1, (0..50).filter(|it| *it != 3))).changes.remove(0);
    let moved =
        change.old.unwrap().backends.into_iter().zip(change.new.unwrap().backends).filter(|(old, new)| old != new);
    assert_eq!(moved.count(), 1);
    assert_eq!(set(&mut table, 1, entry(1, (0..50).filter(|it| *it != 3))).changes, []);
}

#[test]
fn a_full_table_leaves_out_the_largest_service_and_takes_it_back_when_there_is_room() {
    let mut table = ServiceTable::new(10);
    set(&mut table, 1, entry(1, 0..8));
    assert_eq!(set(&mut table, 2, entry(2, 0..9)).refused, [ObjectKey::cluster_wide("2")]);
    assert_eq!(set(&mut table, 3, entry(3, 0..3)).refused, [ObjectKey::cluster_wide("1")]);
    assert_eq!([1, 2, 3].map(|it| table.is_refused(&owner(it))), [true, true, false]);
    assert_eq!(set(&mut table, 3, entry(3, 0..2)).to_retry, [owner(1)]);
}

#[test]
fn a_cluster_ip_that_changes_hands_goes_to_the_new_service_whichever_is_heard_of_first() {
    let mut table = ServiceTable::new(10);
    set(&mut table, 1, entry(7, [1]));
    assert_eq!(set(&mut table, 2, entry(7, [2])).changes, []);
    assert_eq!(set(&mut table, 1, Vec::new()).to_retry, [owner(2)]);
    assert_eq!(set(&mut table, 2, entry(7, [2])).changes[0].new, Some(entry(7, [2]).remove(0).1));
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn the_changes_keep_a_copy_the_same_as_the_table_and_within_the_limit(
        steps in prop::collection::vec((0..5u8, prop::option::of(prop::collection::btree_set(0..20u8, 0..12))), 1..40)
    ) {
        let mut table = ServiceTable::new(20);
        let mut copy = HashMap::new();
        for (name, backends) in steps {
            let update = set(&mut table, name, backends.clone().map(|it| entry(name, it)).unwrap_or_default());
            for change in update.changes {
                prop_assert_eq!(copy.remove(&change.key), change.old);
                copy.extend(change.new.map(|new| (change.key, new)));
            }
            prop_assert_eq!(&copy, &table.iter().map(|(key, it)| (*key, it.clone())).collect());
            prop_assert!(copy.values().map(|it| it.backends.len()).sum::<usize>() <= 20);
            if let Some((key, wanted)) = backends.and_then(|it| entry(name, it).pop()).filter(|_| !table.is_refused(&owner(name))) {
                prop_assert_eq!(BTreeSet::from_iter(&copy[&key].backends), BTreeSet::from_iter(&wanted.backends));
            }
        }
    }
}

//! The database of all services, with transactions, so that a refused call leaves nothing behind.

use std::collections::BTreeMap;

use serde_json::Value;

use super::call::{Refusal, Result};
use super::fields::Fields;
use super::kind::Kind;

pub struct Store {
    /// By kind, and then by id. Ids rise, so a table is also in the order of creation.
    tables: Vec<BTreeMap<String, Value>>,
    /// Each row that the open transaction has written, as it was before.
    undo: BTreeMap<(Kind, String), Option<Value>>,
    serial: u32,
}

impl Store {
    pub fn new() -> Self {
        Self { tables: vec![BTreeMap::new(); Kind::ALL.len()], undo: BTreeMap::new(), serial: 0 }
    }

    pub fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    /// UUIDs differ in their first characters, since a port's link is named after those.
    pub fn new_id(&mut self) -> String {
        let serial = self.next_serial();
        format!("{serial:08x}-c10d-4000-8000-{serial:012x}")
    }

    pub fn table(&self, kind: Kind) -> &BTreeMap<String, Value> {
        &self.tables[kind as usize]
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = &Value> {
        self.table(kind).values()
    }

    pub fn with<'a>(&'a self, kind: Kind, field: &'a str, value: &'a str) -> impl Iterator<Item = &'a Value> {
        self.all(kind).filter(move |row| row[field] == value)
    }

    pub fn ids_with(&self, kind: Kind, field: &str, value: &str) -> Vec<String> {
        self.with(kind, field, value).map(|row| row.id().to_owned()).collect()
    }

    pub fn get(&self, kind: Kind, id: &str) -> Result<&Value> {
        self.table(kind).get(id).ok_or_else(|| Refusal::not_found(kind, id))
    }

    pub fn edit(&mut self, kind: Kind, id: &str) -> Result<&mut Value> {
        let row = self.tables[kind as usize].get_mut(id).ok_or_else(|| Refusal::not_found(kind, id))?;
        self.undo.entry((kind, id.to_owned())).or_insert_with(|| Some(row.clone()));
        Ok(row)
    }

    /// Adds or replaces a row, and returns its id.
    pub fn put(&mut self, kind: Kind, row: Value) -> String {
        let id = row.id().to_owned();
        let old = self.tables[kind as usize].insert(id.clone(), row);
        self.undo.entry((kind, id.clone())).or_insert(old);
        id
    }

    pub fn remove(&mut self, kind: Kind, id: &str) -> Result<Value> {
        let row = self.tables[kind as usize].remove(id).ok_or_else(|| Refusal::not_found(kind, id))?;
        self.undo.entry((kind, id.to_owned())).or_insert_with(|| Some(row.clone()));
        Ok(row)
    }

    /// The ids of the rows that the open transaction has added.
    pub fn added(&self, kind: Kind) -> Vec<String> {
        let added = self.undo.iter().filter(|((of, _), old)| *of == kind && old.is_none());
        added.map(|((_, id), _)| id.clone()).collect()
    }

    pub fn commit(&mut self) {
        self.undo.clear();
    }

    pub fn roll_back(&mut self) {
        for ((kind, id), old) in std::mem::take(&mut self.undo) {
            let table = &mut self.tables[kind as usize];
            match old {
                Some(row) => table.insert(id, row),
                None => table.remove(&id),
            };
        }
    }
}

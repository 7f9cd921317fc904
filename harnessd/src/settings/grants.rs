//! The `grants:` rules of the settings declaration, which names these functions. Each function
//! returns whether `new` revokes access that `old` granted.

use std::collections::BTreeMap;

use harness_proto::names::IsolationMode;

use super::{HttpService, MountSetting};

pub fn nothing<T>(_old: &T, _new: &T) -> bool {
    false
}

/// A higher value grants more access.
pub fn by_level<T: Ord>(old: &T, new: &T) -> bool {
    new < old
}

pub fn by_weaker_isolation(old: &IsolationMode, new: &IsolationMode) -> bool {
    new.get_isolation_strength() > old.get_isolation_strength()
}

pub fn each_item<T: PartialEq>(old: &[T], new: &[T]) -> bool {
    !old.iter().all(|item| new.contains(item))
}

/// For a list of restrictions, in which a new item revokes access.
pub fn by_added_item<T: PartialEq>(old: &[T], new: &[T]) -> bool {
    each_item(new, old)
}

pub fn by_any_change<T: PartialEq>(old: &Option<T>, new: &Option<T>) -> bool {
    old.is_some() && old != new
}

pub fn each_key<T>(old: &BTreeMap<String, T>, new: &BTreeMap<String, T>) -> bool {
    !old.keys().all(|key| new.contains_key(key))
}

pub fn each_service(
    old: &BTreeMap<String, HttpService>,
    new: &BTreeMap<String, HttpService>,
) -> bool {
    old.iter().any(|(name, old_service)| {
        new.get(name).is_none_or(|new_service| {
            new_service.url != old_service.url
                || each_item(&old_service.methods, &new_service.methods)
        })
    })
}

pub fn each_mount(old: &[MountSetting], new: &[MountSetting]) -> bool {
    !old.iter().all(|old_mount| {
        new.iter().any(|new_mount| {
            new_mount.path == old_mount.path && new_mount.writable >= old_mount.writable
        })
    })
}

//! An allowance for each of many holders, which costs nothing for one who holds none of it.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Quota<K> {
    each: usize,
    holders: Mutex<HashMap<K, Weak<Semaphore>>>,
}

impl<K: Eq + Hash> Quota<K> {
    pub fn new(each: usize) -> Self {
        Self {
            each,
            holders: Mutex::default(),
        }
    }

    /// `None` if the holder has less than `amount` left.
    pub fn take(&self, holder: K, amount: u32) -> Option<OwnedSemaphorePermit> {
        let mut holders = self.holders.lock();
        if holders.len() == holders.capacity() {
            holders.retain(|_, left| left.strong_count() > 0);
        }
        let slot = holders.entry(holder).or_default();
        let left = slot
            .upgrade()
            .unwrap_or_else(|| Arc::new(Semaphore::new(self.each)));
        *slot = Arc::downgrade(&left);
        left.try_acquire_many_owned(amount).ok()
    }
}

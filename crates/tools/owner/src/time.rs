//! What an owner keeps about time servers.

use manifest::TimeTrust;
use notation::Format;
use roughtime::{Addresses, Table};
use secret::Key;
use serde::{Deserialize, Serialize};

use crate::home::Entry;
use crate::{Home, HomeError};

#[derive(Serialize, Deserialize)]
struct Servers {
    trust: TimeTrust,
    addresses: Addresses,
}

const TIME_KEY: Entry = ("time.key", Format::new("time server's key", 1));
const SERVERS: Entry = ("timeservers", Format::new("list of time servers", 1));

impl Home {
    /// The key of this machine's own time server. Made on first use.
    pub fn time_key(&self) -> Result<Key, HomeError> {
        self.key(TIME_KEY)
    }

    pub fn time_servers(&self) -> Result<Option<Table>, HomeError> {
        Ok(self.read(SERVERS)?.map(|Servers { trust, addresses }| Table { trust, addresses }))
    }

    pub fn set_time_servers(&self, table: &Table) -> Result<(), HomeError> {
        let Table { trust, addresses } = table.clone();
        self.write(SERVERS, &Servers { trust, addresses })
    }
}

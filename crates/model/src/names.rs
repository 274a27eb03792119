//! The names that callers choose, checked once at the edge.

use std::{borrow::Cow, fmt, ops::Deref, str::FromStr};

use aws_lc_rs::digest;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("must be {0}")]
pub struct NameError(&'static str);

/// Declares a validated string from its type's name, the rule as errors state it, a function that returns the
/// canonical form of a valid text, and its JSON schema.
macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $rule:literal, $check:expr, $schema:tt) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl FromStr for $name {
            type Err = NameError;

            fn from_str(text: &str) -> Result<Self, NameError> {
                let check: fn(&str) -> Option<String> = $check;
                check(text).map(Self).ok_or(NameError($rule))
            }
        }

        impl TryFrom<String> for $name {
            type Error = NameError;

            fn try_from(text: String) -> Result<Self, NameError> {
                text.parse()
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl JsonSchema for $name {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    };
}

name!(
    /// A tenant id, or the name of a sub-agent or credential slot. Safe in a storage path and as a Secret's key.
    Id,
    "1 to 63 letters, digits, '.', '_' or '-', beginning with a letter or digit",
    |text| {
        let starts_well = text.starts_with(|c: char| c.is_ascii_alphanumeric());
        let has_valid_bytes = text.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b));
        (text.len() <= 63 && starts_well && has_valid_bytes).then(|| text.to_owned())
    },
    {"type": "string", "maxLength": 63, "pattern": "^[A-Za-z0-9][A-Za-z0-9._-]*$"}
);

name!(
    /// Any text, so it goes into names and paths only as a hash.
    Thread,
    "1 to 256 bytes",
    |text| (1..=256).contains(&text.len()).then(|| text.to_owned()),
    {
        "type": "string", "minLength": 1, "maxLength": 256,
        "x-kubernetes-validations": [{"rule": "size(bytes(self)) <= 256", "message": "must be at most 256 bytes"}],
    }
);

name!(
    /// The name of a Kubernetes object.
    ObjectName,
    "1 to 63 lower-case letters, digits, '.' or '-', beginning with a letter or digit",
    |text| {
        let is_id = text.parse::<Id>().is_ok();
        let has_forbidden_character = text.contains(|c: char| c == '_' || c.is_uppercase());
        (is_id && !has_forbidden_character).then(|| text.to_owned())
    },
    {"type": "string", "maxLength": 63, "pattern": "^[a-z0-9][a-z0-9.-]*$"}
);

name!(
    /// The name of an environment variable.
    Variable,
    "letters, digits or '_', not beginning with a digit",
    |text| {
        let starts_well = text.starts_with(|c: char| !c.is_ascii_digit());
        let has_valid_bytes = text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
        (text.len() <= 256 && starts_well && has_valid_bytes).then(|| text.to_owned())
    },
    {"type": "string"}
);

name!(
    /// A host name, or `*.suffix` for every name below a suffix. Kept in lower case, with no final dot.
    Host,
    "a host name such as packages.example.com, or a pattern such as *.example.com; an address goes in cidrs",
    |text| {
        let text = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let name = text.strip_prefix("*.").unwrap_or(&text);
        let is_label = |label: &str| {
            (1..=63).contains(&label.len()) && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b))
        };
        // Resolvers read a name that ends in a number as an address.
        let last_label = name.rsplit('.').next().unwrap_or_default();
        let ends_in_word = last_label.starts_with(|c: char| c.is_ascii_alphabetic());
        (text.len() <= 253 && ends_in_word && name.split('.').all(is_label)).then_some(text)
    },
    {
        "type": "string", "maxLength": 253,
        "pattern": r"^(\*\.)?([A-Za-z0-9_-]{1,63}\.)*[A-Za-z][A-Za-z0-9_-]{0,62}\.?$",
    }
);

impl Host {
    /// A name from the network, which cannot be a pattern.
    pub fn exact(text: &str) -> Option<Self> {
        text.parse().ok().filter(|host: &Self| !host.starts_with('*'))
    }

    /// Whether every name that `other` stands for is one of this one's.
    pub fn covers(&self, other: &Self) -> bool {
        match self.strip_prefix('*') {
            Some(suffix) => other.ends_with(suffix),
            None => self == other,
        }
    }
}

pub fn sha256(data: &[u8]) -> String {
    hex::encode(digest::digest(&digest::SHA256, data))
}

/// A 96-bit hash of a list, in hexadecimal. Each part's length is hashed too, so `ab, c` differs from `a, bc`.
pub fn short_hash<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    let mut hash = digest::Context::new(&digest::SHA256);
    for part in parts {
        hash.update(&(part.as_ref().len() as u64).to_le_bytes());
        hash.update(part.as_ref());
    }
    hex::encode(&hash.finish().as_ref()[..12])
}

pub fn random_id() -> String {
    hex::encode(rand::random::<[u8; 12]>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_are_read_as_people_type_them() {
        let read = |text: &str| text.parse::<Host>().ok().map(|host| host.to_string());
        assert_eq!(read("Packages.Example.COM."), Some("packages.example.com".into()));
        assert_eq!(read("*.Example.com"), Some("*.example.com".into()));
        for bad in ["", "*", "*.", "a..b", "a.*.b", "https://a.test", "a.test:443", "203.0.113.10", "0x7f000001", "a b"]
        {
            assert_eq!(read(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_pattern_covers_only_names_below_its_suffix() {
        let covers = |a: &str, b: &str| a.parse::<Host>().unwrap().covers(&b.parse().unwrap());
        let asked = [
            "a.example.com",
            "a.b.example.com",
            "*.b.example.com",
            "*.example.com",
            "example.com",
            "badexample.com",
            "*.com",
        ];
        assert_eq!(asked.map(|host| covers("*.example.com", host)), [true, true, true, true, false, false, false]);
        assert!(!covers("a.example.com", "*.example.com"));
    }

    #[test]
    fn ids_cannot_leave_a_storage_path() {
        for bad in ["", "..", ".a", "a/b", "a b", "é", &"a".repeat(64)] {
            assert!(bad.parse::<Id>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_hash_keeps_its_parts_apart() {
        assert_ne!(short_hash(["ab", "c"]), short_hash(["a", "bc"]));
    }
}

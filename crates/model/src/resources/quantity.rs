//! Amounts of CPU, memory and disk.

use std::{borrow::Cow, fmt, str::FromStr};

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// Each suffix with its size in thousandths, largest first.
const UNITS: [(&str, u128); 12] = [
    ("Pi", 1000 << 50),
    ("P", 1000_u128.pow(6)),
    ("Ti", 1000 << 40),
    ("T", 1000_u128.pow(5)),
    ("Gi", 1000 << 30),
    ("G", 1000_u128.pow(4)),
    ("Mi", 1000 << 20),
    ("M", 1000_u128.pow(3)),
    ("Ki", 1000 << 10),
    ("k", 1000_u128.pow(2)),
    ("", 1000),
    ("m", 1),
];

/// A Kubernetes quantity, in thousandths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "IntOrString")]
pub struct Quantity(u128);

/// `IntOrString` holds only 32 bits.
#[derive(Deserialize)]
#[serde(untagged)]
enum Written {
    Number(u64),
    Text(String),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("must be a quantity such as 500m, 2 or 1.5Gi")]
pub struct QuantityError;

impl Quantity {
    pub const fn millis(millis: u128) -> Self {
        Self(millis)
    }

    pub const fn mebibytes(count: u128) -> Self {
        Self(count * (1000 << 20))
    }

    pub fn whole(self) -> u64 {
        u64::try_from(self.0 / 1000).unwrap_or(u64::MAX)
    }

    #[expect(clippy::cast_precision_loss, reason = "it is for a gauge")]
    pub fn ratio(self, whole: Self) -> f64 {
        self.0 as f64 / whole.0.max(1) as f64
    }

    /// The quantity divided by `parts` and rounded up to a multiple of `step`, but never more than it was.
    #[must_use]
    pub fn share(self, parts: u128, step: Self) -> Self {
        Self((self.0 / parts).next_multiple_of(step.0).min(self.0))
    }
}

impl std::ops::Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl std::ops::Sub for Quantity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        let number_length = text.find(|c: char| c != '.' && !c.is_ascii_digit()).unwrap_or(text.len());
        let (number, unit) = text.split_at(number_length);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if whole.len() > 16 || fraction.len() > 3 {
            return Err(QuantityError);
        }
        let (_, unit_size) = UNITS.into_iter().find(|(name, _)| *name == unit).ok_or(QuantityError)?;
        let decimal_places = u32::try_from(fraction.len()).map_err(|_| QuantityError)?;
        let digits: u128 = [whole, fraction].concat().parse().map_err(|_| QuantityError)?;
        Ok(Self((digits * unit_size).div_ceil(10_u128.pow(decimal_places))))
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let largest_exact_unit = UNITS.into_iter().find(|&(_, size)| self.0 >= size && self.0.is_multiple_of(size));
        let (unit, size) = largest_exact_unit.unwrap_or(("", 1000));
        write!(f, "{}{unit}", self.0 / size)
    }
}

impl TryFrom<Written> for Quantity {
    type Error = QuantityError;

    fn try_from(written: Written) -> Result<Self, QuantityError> {
        match written {
            Written::Number(number) => Ok(Self(u128::from(number) * 1000)),
            Written::Text(text) => text.parse(),
        }
    }
}

impl From<Quantity> for IntOrString {
    fn from(quantity: Quantity) -> Self {
        Self::String(quantity.to_string())
    }
}

impl JsonSchema for Quantity {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "minimum": 0,
            "maxLength": 24,
            "pattern": r"^([0-9]{1,16}(\.[0-9]{1,3})?|\.[0-9]{1,3})(m|k|[MGTP]i?|Ki)?$",
        })
    }
}

/// A sandbox's limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Resources {
    /// Cores, such as `500m` or `2`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Quantity")]
    pub cpu: Option<Quantity>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Quantity")]
    pub memory: Option<Quantity>,
    /// For /workspace, /tmp and the home directory together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Quantity")]
    pub disk: Option<Quantity>,
    /// Processes and threads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "i32", range(min = 1, max = 1_000_000))]
    pub processes: Option<u32>,
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn reads_the_forms_that_people_write() {
        let read = |text: &str| text.parse::<Quantity>().map(|quantity| quantity.to_string()).ok();
        let good = ["500m", "0.5", ".5", "2", "1.5Gi", "1024Mi", "1G", "0"];
        assert_eq!(good.map(|text| read(text).unwrap()), ["500m", "500m", "500m", "2", "1536Mi", "1Gi", "1G", "0"]);
        for bad in ["", ".", "Gi", "-1", "1GB", "1 Gi", "1.2.3", "1e3", "99999999999999999999Pi"] {
            assert_eq!(read(bad), None, "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn prints_what_it_reads_back(count in 0..100_000u128, unit in 0..UNITS.len()) {
            let quantity = Quantity(count * UNITS[unit].1);
            prop_assert_eq!(quantity.to_string().parse(), Ok(quantity));
        }
    }
}

//! The statistics of a few rounds.

use std::fmt;

use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::units::figure;

/// One figure from each round, in order. There is at least one.
#[derive(Clone, Debug)]
pub(super) struct Samples(Vec<f64>);

impl Samples {
    pub(super) fn new(first: f64) -> Self {
        Self(vec![first])
    }

    pub(super) fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    pub(super) fn min(&self) -> f64 {
        self.quantile(0.0)
    }

    pub(super) fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    pub(super) fn max(&self) -> f64 {
        self.quantile(1.0)
    }

    /// Interpolates between neighbours.
    pub(super) fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let rank = share * (sorted.len() - 1) as f64;
        let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
        below + (above - below) * rank.fract()
    }

    /// Divides round by round, which cancels what slowed the whole machine in a round.
    pub(super) fn over(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(a, b)| a / b).collect())
    }

    /// The lowest and highest round, unless they read the same.
    pub(super) fn spread(&self) -> Option<String> {
        let (min, max) = (figure(self.min()), figure(self.max()));
        (min != max).then(|| format!("({min}–{max})"))
    }

    #[cfg(test)]
    pub(super) fn of(values: &[f64]) -> Self {
        Self(values.to_vec())
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&figure(self.median()))?;
        self.spread().map_or(Ok(()), |range| write!(f, " {range}"))
    }
}

impl Serialize for Samples {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Samples", 4)?;
        fields.serialize_field("median", &self.median())?;
        fields.serialize_field("min", &self.min())?;
        fields.serialize_field("max", &self.max())?;
        fields.serialize_field("rounds", &self.0)?;
        fields.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_ignores_an_outlier_and_the_spread_shows_it() {
        let samples = Samples::of(&[21.0, 900.0, 19.5]);
        assert_eq!(samples.to_string(), "21.0 (19.5–900)");
    }

    #[test]
    fn quantiles_interpolate() {
        let samples = Samples::of(&[4.0, 1.0, 3.0, 2.0]);
        assert_eq!(samples.median(), 2.5);
        assert_eq!(samples.quantile(0.25), 1.75);
        assert_eq!(Samples::new(7.0).quantile(0.25), 7.0);
    }

    #[test]
    fn ratios_pair_the_rounds() {
        let ratios = Samples::of(&[10.0, 40.0]).over(&Samples::of(&[20.0, 10.0]));
        assert_eq!(ratios.0, [0.5, 4.0]);
    }
}

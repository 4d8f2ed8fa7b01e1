//! Tables of text on stdout.

use super::output::print_line;
use anyhow::Result;

/// Rows of cells, which are printed with their columns aligned to the left. All rows must have the same length.
#[derive(Default)]
pub struct Table {
    rows: Vec<Vec<String>>,
}

impl Table {
    /// A table with no header.
    pub fn new() -> Self {
        Self::default()
    }

    pub fn with_header<const COLUMNS: usize>(header: [&str; COLUMNS]) -> Self {
        let mut table = Self::new();
        table.push(header.map(String::from));
        table
    }

    pub fn push(&mut self, row: impl IntoIterator<Item = String>) {
        self.rows.push(row.into_iter().collect());
    }

    /// Adds a row to a table of two columns, which are names and their values.
    pub fn push_named(&mut self, name: &str, value: impl ToString) {
        self.push([name.to_owned(), value.to_string()]);
    }

    pub fn print(&self) -> Result<()> {
        let column_count = self.rows.first().map_or(0, Vec::len);
        let widest_cell = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<usize> = (0..column_count).map(widest_cell).collect();
        for row in &self.rows {
            let cells: Vec<String> = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
            print_line(cells.join("  ").trim_end())?;
        }
        Ok(())
    }
}

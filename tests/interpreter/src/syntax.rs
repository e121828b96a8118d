//! The grammar of a function's body, as far as nvcc and inline assembly use it.

/// What stands between two semicolons, or a label, or a brace that opens or closes a scope.
pub enum Statement<'a> {
    Open,
    Close,
    Label(&'a str),
    /// A statement that starts with a dot, such as `.reg .b32 %r<9>`.
    Directive(&'a str),
    Instruction(Instruction<'a>),
}

pub struct Instruction<'a> {
    /// The predicate after an `@`.
    pub guard: Option<Operand<'a>>,
    /// The mnemonic with its modifiers, as in `add.rn.f32`.
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

#[derive(Debug)]
pub enum Operand<'a> {
    Name(&'a str),
    /// An integer, or the bits of a float.
    Number(u64),
    /// `!p`.
    Not(&'a str),
    /// `{a, b}`, `(a, b)` or `a|b`.
    List(Vec<Operand<'a>>),
    /// `[base + offset]`, or `[base, {coordinates}]`.
    Address {
        base: Box<Operand<'a>>,
        offset: u64,
        coordinates: Option<Box<Operand<'a>>>,
    },
}

/// A variable or a parameter, as in `.shared .align 16 .b8 name[64]`.
pub struct Variable<'a> {
    pub name: &'a str,
    pub element_bytes: usize,
    /// The variable's size. It is zero for an array with no length, which is the dynamic shared memory.
    pub bytes: usize,
    pub alignment: usize,
    /// What follows an `=`.
    pub initializer: Option<Operand<'a>>,
}

/// Parses the statements from the `{` that `text` starts with to the matching `}`, and returns each with its
/// line number. `text` must have no comments.
pub fn body(mut text: &str, mut line: usize) -> Vec<(usize, Statement<'_>)> {
    let (mut statements, mut depth) = (Vec::new(), 0);
    loop {
        let rest = text.trim_start();
        line += text[..text.len() - rest.len()].matches('\n').count();
        let name = rest.split(|letter| !is_in_name(letter)).next().unwrap_or_default();
        let (statement, length) = match rest.as_bytes().first() {
            None => return statements,
            Some(b'{') => (Statement::Open, 1),
            Some(b'}') => (Statement::Close, 1),
            _ if rest[name.len()..].starts_with(':') => (Statement::Label(name), name.len() + 1),
            Some(first) => {
                let text = rest.split(';').next().unwrap_or_default();
                let statement = match first {
                    b'.' => Statement::Directive(text),
                    _ => Statement::Instruction(instruction(text)),
                };
                (statement, rest.len().min(text.len() + 1))
            }
        };
        depth += i32::from(matches!(statement, Statement::Open));
        depth -= i32::from(matches!(statement, Statement::Close));
        statements.push((line, statement));
        if depth == 0 {
            return statements;
        }
        line += rest[..length].matches('\n').count();
        text = &rest[length..];
    }
}

fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '_' | '$' | '%')
}

fn instruction(text: &str) -> Instruction<'_> {
    let (guard, text) = match text.strip_prefix('@').and_then(|text| text.split_once(char::is_whitespace)) {
        Some((guard, rest)) => (Some(operand(guard)), rest.trim_start()),
        None => (None, text),
    };
    let length = text.find(|letter| !is_in_name(letter) && !matches!(letter, '.' | ':'));
    let (opcode, operands) = text.split_at(length.unwrap_or(text.len()));
    Instruction { guard, opcode, operands: list(operands) }
}

/// Splits at the commas that no bracket encloses.
fn list(text: &str) -> Vec<Operand<'_>> {
    let mut depth = 0;
    let pieces = text.split(|letter| {
        depth += i32::from(matches!(letter, '{' | '[' | '(')) - i32::from(matches!(letter, '}' | ']' | ')'));
        letter == ',' && depth == 0
    });
    pieces.filter(|piece| !piece.trim().is_empty()).map(operand).collect()
}

/// Parses one operand. Text of no known form becomes a name, so the error comes later, when the name is
/// looked up.
fn operand(text: &str) -> Operand<'_> {
    let text = text.trim();
    if let Some(inner) = text.strip_prefix(['{', '(']).and_then(|text| text.strip_suffix(['}', ')'])) {
        return Operand::List(list(inner));
    }
    if let Some(inner) = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')) {
        let (place, coordinates) = inner.split_once(',').map_or((inner, None), |(a, b)| (a, Some(b)));
        let (base, offset) = place
            .split_once('+')
            .and_then(|(base, offset)| Some((base, number(offset)?)))
            .unwrap_or((place, 0));
        let coordinates = coordinates.map(|text| Box::new(operand(text)));
        return Operand::Address { base: Box::new(operand(base)), offset, coordinates };
    }
    if text.contains('|') {
        return Operand::List(text.split('|').map(operand).collect());
    }
    text.strip_prefix('!')
        .map(Operand::Not)
        .or(number(text).map(Operand::Number))
        .unwrap_or(Operand::Name(text))
}

fn number(text: &str) -> Option<u64> {
    let text = text.trim().trim_end_matches('U');
    if let Some(magnitude) = text.strip_prefix('-') {
        return number(magnitude).map(u64::wrapping_neg);
    }
    match text.get(..2) {
        Some("0x" | "0X" | "0f" | "0F" | "0d" | "0D") => u64::from_str_radix(&text[2..], 16).ok(),
        _ => text.parse().ok(),
    }
}

pub fn variable(text: &str) -> Option<Variable<'_>> {
    let (text, initializer) = text.split_once('=').map_or((text, None), |(a, b)| (a, Some(operand(b))));
    let words: Vec<&str> = text.split_whitespace().collect();
    let bits = words.iter().find_map(|word| word.strip_prefix('.')?.get(1..)?.parse::<usize>().ok())?;
    // An `.align` after `.ptr` describes the memory that the parameter points to, and so is ignored.
    let own = words.split(|&word| word == ".ptr").next()?;
    let alignment = own.windows(2).find(|pair| pair[0] == ".align").and_then(|pair| pair[1].parse().ok());
    let (name, length) = words.last()?.split_once('[').unwrap_or((words.last()?, "1]"));
    let (element_bytes, length) = (bits / 8, length.trim_end_matches(']').parse().unwrap_or(0));
    let alignment = alignment.unwrap_or(element_bytes);
    Some(Variable { name, element_bytes, bytes: element_bytes * length, alignment, initializer })
}

"""Messages that both the checks on the host and those under `checkify` give."""


def id_out_of_range(where: str, value: object, num_rows: object) -> str:
    return (
        f"{where} is {value}, but the table has {num_rows} rows. Ids start at 0; to treat such "
        'ids as padding, pass out_of_range="skip".'
    )
